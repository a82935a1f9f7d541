#!/bin/sh
# Runs in a fresh Debian root that has the package and examples/ring.c in /root.
set -eux
export DEBIAN_FRONTEND=noninteractive CARPOOL_SOCKET=/run/carpool/socket
rm -f /etc/dpkg/dpkg.cfg.d/*
apt-get -qq update
apt-get -qq -y --no-install-recommends install /root/carpool_*.deb >/dev/null
test -z "$(find /usr/lib -name 'libucp.so*' -o -name 'libpmix.so*')"
id carpool | grep render
ls /usr/share/man/man1/carpool.1.gz /usr/share/bash-completion/completions/carpool \
    /usr/share/zsh/vendor-completions/_carpool /usr/share/fish/vendor_completions.d/carpool.fish \
    /etc/systemd/system/multi-user.target.wants/carpool.service
grep -x 'ExecStart="/usr/bin/carpool" daemon .*' /lib/systemd/system/carpool.service

install -d -o carpool -g carpool -m 750 /run/carpool
setpriv --reuid carpool --regid carpool --init-groups carpool daemon &
timeout 30 sh -c 'until carpool ps; do sleep 0.1; done' 2>/dev/null
carpool load ring /root/ring.c
carpool run --priority low -- carpool ls | grep '^ring '

dpkg --install /root/carpool_*.deb
carpool restart
carpool ls | grep '^ring '

apt-get -qq -y --no-install-recommends install gcc libc6-dev >/dev/null
carpool-oshcc /root/ring.c -o /root/ring
carpool-oshrun -np 2 /root/ring | grep -x '2 PEs were sent 3 in all'
carpool stop --force
wait $!

apt-get -qq -y purge carpool >/dev/null
test -z "$(find /usr /etc -iname '*carpool*')"
