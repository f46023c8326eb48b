#!/usr/bin/env bash
# The first process of a test machine, inside namespaces of its own. When its input closes it ends, and the
# kernel ends every other process of the machine.
#
#   boot.sh NAME FOLDER [HIDDEN FOLDER]...
set -euo pipefail
[ $$ = 1 ] || { echo "boot.sh must be the first process of a new PID namespace." >&2; exit 1; }
name=$1 folder=$2
shift 2

echo "$name" >/proc/sys/kernel/hostname
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/sshd /run/home /run/etc /run/packages
mount --bind "$folder/home" /run/home
mount --bind "$folder/etc" /run/etc
for file in hosts nsswitch.conf passwd shadow; do
    [ ! -e "/etc/$file" ] || mount --bind "$folder/etc/$file" "/etc/$file"
done
for link in "$folder"/packages/*; do
    mkdir "/run/packages/${link##*/}"
    mount --bind -o ro "$link" "/run/packages/${link##*/}"
done
cd /
mount --bind "$folder/tmp" /tmp
for hidden in "$@"; do
    [ ! -d "$hidden" ] || mount -t tmpfs tmpfs "$hidden"
done

"$(command -v sshd)" -f /run/etc/sshd_config -E /tmp/sshd.log
echo up
cat >/dev/null  # while bash waits for it, it also reaps orphans
exit
