#!/bin/sh
# Runs in the bare guest: installs, upgrades, removes and purges the packages first.deb and second.deb in /mnt.
# Then it installs as `make install` does.
set -eu
nomad=$(readlink /mnt/nomad)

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
    [ "$(scrape | sed -n 's/^allocscope_probe_up{.*} //p' | sort -u)" = 1 ] || fail "$(scrape | grep probe_up)"
    dir /proc /proc /proc >/dev/null
    [ "$(scans)" = 3 ] || fail "3 scans were counted as '$(scans)'"
}

await() {
    for _ in $(seq 120); do
        scrape | grep -q "$1" && return
        sleep 1
    done
    fail "no series matches $1"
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

step "a Nomad appears"
cat >/run/nomad.hcl <<'END'
data_dir = "/var/tmp/nomad"
bind_addr = "127.0.0.1"
disable_update_check = true
advertise { http = "127.0.0.1"  rpc = "127.0.0.1"  serf = "127.0.0.1" }
consul { auto_advertise = false  server_auto_join = false  client_auto_join = false }
server { enabled = true  bootstrap_expect = 1 }
client {
  enabled = true
  network_interface = "lo"
  cpu_total_compute = 1000
  options { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }
}
plugin "raw_exec" { config { enabled = true } }
END
cat >/run/job.hcl <<'END'
job "scanner" {
  datacenters = ["dc1"]
  task "main" {
    driver = "raw_exec"
    config {
      command = "/bin/sh"
      args = ["-c", "ls /proc /proc; exec sleep 86400"]
    }
  }
}
END
systemd-run --quiet --unit=nomad "$nomad" agent -config=/run/nomad.hcl
await '^allocscope_node_info{'
until "$nomad" job run -detach /run/job.hcl; do sleep 1; done
await '^allocscope_job_proc_scans_total{.*nomad_job="scanner".*role="task"} 2$'

step "upgrade, with changed settings"
port=14647
echo "ALLOCSCOPE_WEB_LISTEN_ADDRESS=127.0.0.1:$port" >>/etc/allocscope/allocscope.env
old_pid=$(main_pid)
dpkg --install /mnt/second.deb </dev/null
[ "$(main_pid)" != "$old_pid" ] || fail "the old agent still runs"
assert_working
await '^allocscope_job_memory_rss_bytes{.*nomad_job="scanner".*role="task"}'

step remove
dpkg --remove allocscope
! pgrep -x allocscope || fail "the agent still runs"
grep -q $port /etc/allocscope/allocscope.env || fail "the settings are gone"

step purge
dpkg --purge allocscope
! systemctl cat allocscope 2>/dev/null || fail "systemd still knows the unit"
[ -z "$(systemctl --failed --no-legend)" ] || fail "$(systemctl --failed)"
files | diff /run/files-before - || fail "these files differ"

step "make install, and make uninstall"
port=14646
mkdir /var/tmp/tree
tar -C /var/tmp/tree -xf /mnt/tree.tar
export DESTDIR= PREFIX=/usr/local
/mnt/install.sh /var/tmp/tree
assert_working
/mnt/install.sh
! pgrep -x allocscope || fail "the agent still runs"
! systemctl cat allocscope 2>/dev/null || fail "systemd still knows the unit"
step passed
