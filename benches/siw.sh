#!/usr/bin/env bash
# Compares `iwarp perf` with perftest on siw, in the guest of the siw lab, and prints Markdown tables.
#
#   benches/siw.sh [offload] [tcp]    the comparisons to make (both)
#
#   offload   `--backend rnic` against perftest: the cost of our layer over libibverbs
#   tcp       `--backend tcp` against siw under perftest, both with CRC
#
#   PAIRS     runs of each side for one row (7)
#   RUN       seconds that each run measures (2)
#
# The two sides take turns, and which goes first alternates. A ratio above 1 is in our favour. The
# guest is emulated, so only the ratios mean anything.
set -euo pipefail
cd "$(dirname "$0")/.."
export PAIRS=${PAIRS:-7} RUN=${RUN:-2}
address=192.0.2.2
port=21000

if [[ -z ${LAB_GUEST:-} ]]; then
  cargo build --release --quiet -p iwarp-cli
  iwarp=$(realpath "${CARGO_TARGET_DIR:-target}")/release/iwarp
  LAB_TIMEOUT=$((300 + PAIRS * 7 * (2 * RUN + 20))) conformance/lab/run host \
    "guest $(printf %q "IWARP=${iwarp@Q} PAIRS=$PAIRS RUN=$RUN benches/siw.sh $*")"
  exit
fi

# Runs a server on one processor and its client on the other, and prints what the client does.
both_ends() {
  local server=$1 client=$2
  timeout $((RUN + 30)) taskset -c 0 $server -p "$port" >/dev/null &
  await-port "$port"
  timeout $((RUN + 30)) taskset -c 1 $client -p "$port" || kill $!
  wait $!
}

# These two print operations a second, or for "latency" the median half round trip in microseconds.
ours() {
  local backend=$1 size=$2 depth=$3 test field
  local perf="$IWARP perf -a $address --backend $backend"
  if [[ $depth == latency ]]; then
    test="--op send --latency" field='latency_p50_ns'
  else
    test="--op write --depth $depth" field='ops_per_second'
  fi
  both_ends "$perf -s" "$perf -c $test --size $size --seconds $RUN --json" |
    sed -n "s/.*\"$field\":\([0-9.]*\).*/\1/p" |
    awk -v depth="$depth" '{ print depth == "latency" ? $1 / 1000 : $1 }'
}

perftest() {
  local size=$1 depth=$2 test
  if [[ $depth == latency ]]; then
    # Only a counted run reports a median.
    test="ib_send_lat -R -F -d siw0 -s $size -n $((RUN * 4000))"
    both_ends "$test" "$test $address" | awk -v size="$size" '$1 == size { print $5 }'
  else
    # It leaves out a second at each end. The message rate has too few digits, so this counts.
    test="ib_write_bw -R -F -d siw0 -s $size -t $depth -D $((RUN + 2)) -f 1"
    both_ends "$test" "$test $address" | awk -v size="$size" -v run="$RUN" '$1 == size { print $2 / run }'
  fi
}

# perftest connects twice, and its client can be there before its server listens again.
theirs() {
  local attempt
  for attempt in 1 2 3 4 5; do
    perftest "$@" 2>"$TMPDIR/perftest.log" | grep . && return
    echo "siw.sh: perftest did not start (attempt $attempt): $(head -n 1 "$TMPDIR/perftest.log")" >&2
    port=$((port + 1000))
  done
}

# Prints the median, least and greatest of the numbers on standard input.
summary() {
  sort -g | awk '{ at[NR] = $1 } END { print (at[int((NR + 1) / 2)] + at[int(NR / 2) + 1]) / 2, at[1], at[NR] }'
}

row() {
  local label=$1 backend=$2 size=$3 depth=$4 pair side pairs='' unit=ops/s ratio='$1 / $2'
  local -A figure
  [[ $depth == latency ]] && unit=us ratio='$2 / $1'
  for ((pair = 0; pair < PAIRS; pair++)); do
    for side in $((pair % 2)) $((1 - pair % 2)); do
      port=$((port + 1))
      if ((side)); then
        figure[theirs]=$(theirs "$size" "$depth")
      else
        figure[ours]=$(ours "$backend" "$size" "$depth")
      fi
    done
    [[ -n ${figure[ours]} && -n ${figure[theirs]} ]] || { echo "siw.sh: no figure for $label" >&2; exit 1; }
    pairs+="${figure[ours]} ${figure[theirs]}"$'\n'
  done
  of() { printf %s "$pairs" | awk "{ print $1 }" | summary; }
  printf "| %s | %.0f $unit | %.0f $unit | %.2f | %.2f to %.2f |\n" "$label" \
    "$(of '$1' | cut -d' ' -f1)" "$(of '$2' | cut -d' ' -f1)" $(of "$ratio")
}

heading() {
  printf '\n| Work | %s | %s | Median ratio | Range |\n|---|---|---|---|---|\n' "$1" "$2"
}

for comparison in ${*:-offload tcp}; do
  case $comparison in
    offload)
      echo 0 >/sys/module/siw/parameters/mpa_crc_required
      heading '`iwarp perf --backend rnic`' 'perftest'
      row '64 B Write, depth 128' rnic 64 128
      row '4 KiB Write, depth 128' rnic 4096 128
      row '64 KiB Write, depth 16' rnic 65536 16
      row '64 B Send, half a round trip' rnic 64 latency
      ;;
    tcp)
      echo 1 >/sys/module/siw/parameters/mpa_crc_required
      heading '`iwarp perf --backend tcp`' 'perftest on siw, with CRC'
      row '64 B Write, depth 128' tcp 64 128
      row '4 KiB Write, depth 128' tcp 4096 128
      row '64 B Send, half a round trip' tcp 64 latency
      ;;
    *) echo "usage: benches/siw.sh [offload] [tcp]" >&2; exit 2 ;;
  esac
done
