#!/bin/sh
# install.sh TREE: copy a tree from package.py into $DESTDIR, and start the service. With no TREE: remove it.
set -eu
umask 022
base=$DESTDIR$PREFIX
settings=etc/allocscope/allocscope.env

on_this_host() { [ -z "$DESTDIR" ] && [ -d /run/systemd/system ]; }

remove_files() {
    rm -rf "$base/bin/allocscope" "$base/lib/allocscope" "$base/lib/systemd/system/allocscope.service" \
        "$base/share/allocscope" "$base/share/doc/allocscope"
}

if [ $# = 0 ]; then
    if on_this_host && [ -e "$base/lib/systemd/system/allocscope.service" ]; then
        systemctl disable --now allocscope.service
    fi
    remove_files
    if on_this_host; then systemctl daemon-reload; fi
    echo "Removed allocscope from $base. Its settings and history stay in $DESTDIR/etc/allocscope and $DESTDIR/var/lib/allocscope."
    exit
fi

remove_files
mkdir -p "$base"
# Directories that exist keep their modes, and links to directories stay links.
tar -C "$1$PREFIX" -c . | tar -C "$base" -x --no-same-owner --no-overwrite-dir --keep-directory-symlink
[ -e "$DESTDIR/$settings" ] || install -D -m 644 "$1/$settings" "$DESTDIR/$settings"
if on_this_host; then
    systemctl daemon-reload
    systemctl enable "$base/lib/systemd/system/allocscope.service"
    systemctl restart allocscope.service
    echo "allocscope is running. Settings: /$settings"
else
    echo "Installed allocscope in $base. No service was started; start it with: allocscope run"
fi
