# shellcheck shell=bash
# Sourced by the scenarios: each step prints a line, and the first failure ends the script.

say() { printf '%4d s  %s\n' "$SECONDS" "$*"; }
die() { echo "FAILED: $*" >&2; exit 1; }

# expect WHAT CMD...
expect() {
  local output
  output=$("${@:2}" 2>&1) || die "$1"$'\n'"$output"
  say "ok: $1"
}

# await WHAT CMD...: retries CMD until it succeeds. An emulated guest on a busy host is very slow.
await() {
  local output end=$((SECONDS + 400))
  until output=$("${@:2}" 2>&1); do
    ((SECONDS < end)) || die "timed out: $1"$'\n'"$output"
    sleep 1
  done
  say "ok: $1"
}

# prints PATTERN CMD...: whatever its status, a line of its output matches.
prints() {
  local output
  output=$("${@:2}" 2>&1) || true
  echo "$output"
  grep -Eq -- "$1" <<<"$output"
}

# exits STATUS CMD...
exits() {
  local status=0
  "${@:2}" || status=$?
  ((status == $1))
}

# holds ARITHMETIC
holds() { echo "$1" && (($1)); }
