# shellcheck shell=bash disable=SC2154 # sourced by `lab`, whose variables and helpers it uses
# The link between the cloud and the edge, in a namespace of its own:
#
#   cloud:wan -- cloud   cloud-tap -- wirefilter -- edge-tap   edge -- edge:wan
#
# It routes packets, since a bridge would leave them charged to their sender's socket, and the sender would feel
# the queue. Packets pass the taps only while those exist. A tap's queue sets the rate, and wirefilter the delay and loss.

# Interfaces send nothing of their own. A full queue would starve ARP, so all share one address instead.
quiet='address 02:00:0a:4d:00:00 arp off addrgenmode none'

# Routing tables, each with one default route.
to_cloud=1 to_edge=2 to_cloud_tap=3 to_edge_tap=4

make_link() {
  ip netns add "$name-link"
  inside link busybox sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.{all,default}.rp_filter=0
  local end
  for end in cloud edge; do
    ip link add wan netns "$name-$end" type veth peer "$end" netns "$name-link"
    inside "$end" ip -batch - <<<"link set wan $quiet"
    printf '%s\n' "link set $end $quiet" "link set $end up" | inside link ip -batch -
  done
  inside link ip -batch - <<END
route add default dev cloud table $to_cloud
route add default dev edge table $to_edge
rule add priority 1 iif cloud table $to_cloud_tap
rule add priority 1 iif edge table $to_edge_tap
rule add priority 2 iif cloud table $to_edge
rule add priority 2 iif edge table $to_cloud
rule add priority 2 iif cloud-tap table $to_cloud
rule add priority 2 iif edge-tap table $to_edge
END
}

# The site's nodes reach each other directly, and the cloud across the link.
join_lan() {
  ip link add wan netns "$name-$side" type veth peer "$side" netns "$name-link"
  inside "$side" ip -batch - <<<"link set wan $quiet"
  inside link ip -batch - <<END
link set $side $quiet
link set $side up
route add $node_ip dev $side table $to_edge
route add $node_cidr dev $side table $to_edge
rule add priority 0 iif edge to $node_ip table $to_edge
rule add priority 0 iif edge to $node_cidr table $to_edge
rule add priority 1 iif $side to $cloud_ip table $to_edge_tap
rule add priority 2 iif $side to $cloud_ip table $to_cloud
rule add priority 3 iif $side table $to_edge
END
}

has_taps() { inside link ip link show edge-tap &>/dev/null; }

# segments_at_once N: with 1, each packet is queued, lost and counted on its own.
segments_at_once() {
  local end
  for end in cloud edge; do inside "$end" ip link set wan gso_max_segs "$1"; done
}

make_taps() {
  segments_at_once 1
  inside link ip -batch - <<END
tuntap add cloud-tap mode tap
tuntap add edge-tap mode tap
link set cloud-tap $quiet
link set edge-tap $quiet
link set cloud-tap up
link set edge-tap up
route add default dev cloud-tap table $to_cloud_tap
route add default dev edge-tap table $to_edge_tap
END
}

remove_taps() {
  printf 'link del %s\n' cloud-tap edge-tap | inside link ip -batch -
  segments_at_once 65535
}

# limit_rate KBIT_PER_S: the bucket holds one packet and 2 ms, which makes up for a late timer.
limit_rate() {
  local tap
  for tap in cloud-tap edge-tap; do
    echo "qdisc replace dev $tap root handle 1: tbf rate ${1}kbit burst $((1600 + $1 / 4)) limit 1000"
    echo "qdisc replace dev $tap parent 1:1 handle 2: pfifo limit 1000"
  done | inside link tc -batch -
}

carries() { [[ $(inside link ip link show "$1") == *LOWER_UP* ]]; }

# start_wirefilter ROUND_TRIP_MS LOSS_PERCENT: it can open one tap itself, and reaches the other through a hub.
# Both run ahead of other processes, so that a busy machine does not lengthen the round trip.
start_wirefilter() {
  local hub=$dir/link-hub one_way=$(($1 / 2)).$(($1 % 2 * 5))
  rm -rf "$hub"
  inside link nice -n -20 vde_switch --daemon --hub --tap cloud-tap --sock "$hub" </dev/null >>"$dir/log/link.log" 2>&1
  await vde_switch test -S "$hub/ctl"
  # shellcheck disable=SC2016 # for the inner shell; wirefilter ends with its input
  daemon link link nice -n -20 sh -c 'sleep infinity | wirefilter "$@"' - -v "$hub:tap://edge-tap" -d "$one_way" -l "$2"
  await wirefilter carries edge-tap
}

stop_wirefilter() { await "wirefilter to end" empty_netns "$name-link"; }

cmd_link() {
  if [[ $* == off ]]; then
    stop_wirefilter
    if has_taps; then remove_taps; fi
  elif [[ $* =~ ^(0|[1-9][0-9]*)\ [1-9][0-9]*(\ (100|[0-9]{1,2}(\.[0-9]+)?))?$ ]]; then
    stop_wirefilter
    has_taps || make_taps
    limit_rate "$2"
    start_wirefilter "$1" "${3:-0}"
  else
    die "usage: lab link ROUND_TRIP_MS KBIT_PER_S [LOSS_PERCENT] | off"
  fi
}
