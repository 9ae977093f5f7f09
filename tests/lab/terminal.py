"""A real terminal of 80 columns, in tmux."""

import subprocess

from tests.lab import programs
from tests.lab.support import eventually


class Terminal:
    def __init__(self, socket, command):
        self._tmux = [programs.system("tmux"), "-u", "-f", "/dev/null", "-S", socket]
        script = f"unset LINES COLUMNS; trap : INT; {command}; echo exit status $?; read line"
        self.tmux("new-session", "-d", "-x", "80", "-y", "20", script)

    def tmux(self, *arguments):
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True, check=True).stdout

    def expect(self, text, after=()):
        """Press keys, and return the screen's lines once it shows the text."""
        if after:
            self.tmux("send-keys", *after)

        def shown():
            screen = self.tmux("capture-pane", "-p")
            assert text in screen, screen
            return screen.splitlines()

        return eventually(shown, interval=0.05)
