#!/usr/bin/env bash
# boot.sh ROOT: runs systemd on the root filesystem ROOT in new namespaces, with no network, no hardware
# devices and an empty /sys. ROOT must be disposable, since its boot units are deleted. Start this script in
# an empty cgroup v2. Killing it terminates every process in the namespaces.
set -euo pipefail
root="$(realpath "$1")"
[ "$root" != / ] || { echo "ROOT must not resolve to /, found $1" >&2; exit 2; }
if [ $$ != 1 ]; then
    exec unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child "$0" "$root"
fi

# Delete the boot units and generators, which would configure the host's kernel.
rm -rf "${root:?}"/{etc,lib}/systemd/{system/*.wants,system-generators}

mount --bind "$root" "$root"
cd "$root"
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
for directory in dev run sys; do mount -t tmpfs -o mode=755 tmpfs $directory; done
mkdir -p sys/fs/cgroup
mount -t cgroup2 cgroup2 sys/fs/cgroup
cp -a /dev/{null,zero,full,random,urandom} dev
touch dev/console

pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
exec env -i container=test /usr/bin/setpriv \
    --bounding-set=-audit_control,-audit_read,-sys_boot,-sys_module,-sys_rawio,-sys_time \
    /lib/systemd/systemd --unit=basic.target
