"""A real browser that can reach nothing: $ALLOCSCOPE_TEST_BROWSER, or Chromium or Chrome on the PATH."""

import os
import shutil
from contextlib import contextmanager

from tests.lab.support import Unavailable

# Ubuntu's `chromium` is a stub for a snap, so Chrome goes first.
BROWSERS = ("google-chrome", "chromium", "chromium-browser")


@contextmanager
def launched():
    # The guest has no Playwright.
    from playwright.sync_api import sync_playwright

    path = os.environ.get("ALLOCSCOPE_TEST_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        path = path or shutil.which(playwright.chromium.executable_path)
        if not path:
            raise Unavailable("no browser; install Chromium or Chrome, or set ALLOCSCOPE_TEST_BROWSER")
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
