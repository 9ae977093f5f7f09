# package.py fills in the facts. The files are final: nothing is to be stripped, compiled or rewritten.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w12.zstdio

Name: allocscope
Version: ${version}
Release: ${release}
Summary: Names who causes which load on a Nomad client host
License: See /usr/lib/allocscope/licenses
AutoReqProv: no
Requires: glibc >= ${glibc}, libgcc

%description
An eBPF agent that charges Consul traffic, syncs, /proc scans, CPU and memory
to Nomad's executors, allocations and jobs, and serves them to Prometheus.
It carries its own Python and libbpf.

%install
cp -a ${root}/. %{buildroot}

%post
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
    systemctl --quiet enable allocscope.service || :
    if [ -d /run/systemd/system ]; then systemctl start allocscope.service || :; fi
fi

%preun
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
    if [ -d /run/systemd/system ]; then systemctl stop allocscope.service || :; fi
    systemctl --quiet disable allocscope.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" != 0 ]; then systemctl try-restart allocscope.service || :; fi
fi

%files
%dir /etc/allocscope
%config(noreplace) /etc/allocscope/allocscope.env
/usr/bin/allocscope
/usr/lib/allocscope
/usr/lib/systemd/system/allocscope.service
/usr/share/allocscope
%doc /usr/share/doc/allocscope
