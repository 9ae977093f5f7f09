#!/bin/sh
# Runs in the bare guest: installs, upgrades, removes and purges the packages first.deb and second.deb in /mnt.
set -eu

step() { echo "== $*"; }
fail() {
    echo "FAILED: $*"
    journalctl --unit=allocscope --lines=30 --no-pager
    exit 1
}
files() { find /etc /opt /usr /var/lib -xdev ! -path '/var/lib/dpkg/*' | sort; }
main_pid() { systemctl show --value --property=MainPID allocscope; }
scrape() { busybox wget -q -O - "http://127.0.0.1:$port/metrics"; }
scans() { scrape | sed -n 's/^allocscope_proc_scans_total{.*process="dir".*} //p'; }

assert_working() {
    systemctl --quiet is-enabled allocscope || fail "the service is not enabled"
    systemctl --quiet is-active allocscope || fail "the service does not run"
    [ "$(scrape | grep -c '^allocscope_probe_up{.*} 1$')" = 6 ] || fail "$(scrape | grep probe_up)"
    dir /proc /proc /proc >/dev/null
    [ "$(scans)" = 3 ] || fail "3 scans were counted as '$(scans)'"
}

step "the guest has neither Python nor libbpf"
[ -z "$(find /usr -name 'python3*' -type f -o -name 'libbpf*')" ] || fail "it has"
files >/run/files-before

step install
port=14646
dpkg --install /mnt/first.deb
assert_working
allocscope check || fail "allocscope check"
allocscope top --once >/dev/null || fail "allocscope top"
[ -z "$(dpkg --verify allocscope)" ] || fail "running it changed its files"

step "upgrade, with changed settings"
port=14647
echo "ALLOCSCOPE_WEB_LISTEN_ADDRESS=127.0.0.1:$port" >>/etc/allocscope/allocscope.env
old_pid=$(main_pid)
dpkg --install /mnt/second.deb </dev/null
[ "$(main_pid)" != "$old_pid" ] || fail "the old agent still runs"
assert_working

step remove
dpkg --remove allocscope
! pgrep -x allocscope || fail "the agent still runs"
grep -q $port /etc/allocscope/allocscope.env || fail "the settings are gone"

step purge
dpkg --purge allocscope
! systemctl cat allocscope 2>/dev/null || fail "systemd still knows the unit"
[ -z "$(systemctl --failed --no-legend)" ] || fail "$(systemctl --failed)"
files | diff /run/files-before - || fail "these files differ"
step passed
