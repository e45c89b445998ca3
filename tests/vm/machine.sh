# shellcheck shell=bash
# Sourced by the scenarios: a QEMU guest on the edge side of a lab, whose control plane is all it can reach.

lab=$PWD/tests/lab/lab
LAB_DIR=$(mktemp -ut holdfast-vm-XXXXXX)
export LAB_DIR
vm=$LAB_DIR/vm image=$LAB_DIR/vm/image qemu=

kc() { "$lab" kubectl "$@"; }

# prepare ARCH SCENARIO [PACKAGE...]: starts the control plane, and leaves the guest's files in $image.
prepare() {
  local base
  arch=$1
  base=$(tests/vm/root "$arch" "${@:3}")
  trap clean_up EXIT
  "$lab" up --no-eviction >/dev/null
  mkdir "$vm"
  cp -a "$base" "$image"
  cp -r tests/vm/files/{common,"$2"}/* "$image"
  cp "$image"/boot/vmlinuz-* "$vm/kernel"
  ln -s /dev/nvme0n2 "$image/var.disk"
  : >"$image/etc/machine-id"
  systemctl --quiet --root "$image" enable remote.service kubelet.service
  # Nothing here needs these, and emulating them would double the time that a boot takes.
  systemctl --quiet --root "$image" mask {getty,timers}.target modprobe@.service kmod-static-nodes.service \
    systemd-{udevd,udev-trigger,logind,sysusers,tmpfiles-setup-dev,update-utmp,update-utmp-runlevel}.service \
    systemd-udevd-{control,kernel}.socket {dev-hugepages,dev-mqueue,sys-kernel-debug,sys-kernel-tracing}.mount
}

clean_up() {
  local status=$?
  if ((status)) && [[ $qemu ]]; then
    tail -n 20 "$vm/console"
    patience=30 guest journalctl --boot --lines 80 --no-pager || true
  fi >&2
  [[ -z $qemu ]] || cut_power
  "$lab" down
}

# /var has a disk of its own, so that the root can be read-only.
make_disks() {
  mv "$image/var" "$vm/var"
  mkdir "$image/var"
  mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$image" "$vm/root.disk" 1500M >/dev/null
  mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$vm/var" "$vm/var.disk" 1G >/dev/null
  rm -rf --one-file-system "$image" "${vm:?}/var"
}

# boot ro|rw [QEMU_ARG...]: the guest's network stays down until `plug`. $kernel_flags go to its kernel.
boot() {
  local machine console
  case $arch in
    arm64) machine=(qemu-system-aarch64 -M virt -cpu cortex-a53 -m 512) console=ttyAMA0 ;;
    amd64) machine=(qemu-system-x86_64 -M q35 -m 1024) console=ttyS0 ;;
  esac
  rm -f "$vm"/remote.{in,out}
  mkfifo "$vm"/remote.{in,out}
  exec 8<>"$vm/remote.in" 9<>"$vm/remote.out"
  "$lab" edge "${machine[@]}" -accel tcg -nodefaults -display none -no-reboot -serial "file:$vm/console" \
    -kernel "$vm/kernel" -append "root=/dev/nvme0n1 rootwait $1 console=$console quiet panic=-1 mitigations=off cryptomgr.notests ${kernel_flags:-}" \
    -device nvme,serial=1 \
    -drive "if=none,id=root,format=raw,file=$vm/root.disk" -device nvme-ns,drive=root,nsid=1 \
    -drive "if=none,id=var,format=raw,file=$vm/var.disk" -device nvme-ns,drive=var,nsid=2 \
    -device virtio-serial-pci -chardev "pipe,id=remote,path=$vm/remote" -device virtserialport,chardev=remote,nr=1 \
    -netdev user,id=wan,ipv6=off -device virtio-net-pci,netdev=wan,romfile= \
    "${@:2}" &
  qemu=$!
  # What is sent before the greeting is lost.
  read -rt 600 <&9 || die "the guest does not boot"
  expect "the guest boots with a root that is $1" prints "^$1," guest findmnt -no OPTIONS /
  expect "the boot finishes, and no unit has failed" guest systemctl is-system-running --wait
}

cut_power() {
  kill -KILL "$qemu" || true
  wait "$qemu" 2>/dev/null || true
  qemu=
}

# guest CMD...: runs it there, with its output and status.
guest() {
  local output status
  echo "${*@Q}" >&8
  IFS= read -rd $'\36' -t "${patience:-600}" output <&9 || { echo "the guest does not answer: $*" >&2; return 255; }
  read -r status <&9
  printf %s "$output"
  return "$status"
}

# The addresses are those of QEMU's user networking.
plug() { guest sh -ec 'ip link set eth0 up; ip addr add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2'; }

# property UNIT NAME
property() { guest systemctl show --timestamp=unix --value --property "$2" "$1"; }

# status_line PATTERN
status_line() { prints "Status: \"$1" guest systemctl status --lines 0 --full holdfast.service; }

readyz() { guest curl -so /dev/null -w '%{http_code}' http://127.0.0.1:10267/v1/readyz; }

expect_waiting() {
  expect "the agent waits for the node to join" status_line 'waiting for this node to join'
  expect "it is active" guest systemctl is-active holdfast.service
  expect "it is not ready" prints '^500$' readyz
}
