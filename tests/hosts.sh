#!/usr/bin/env bash
# Usage: tests/hosts.sh [PYTEST_ARGUMENT...], with MPICH's mpiexec and its Python first on PATH.
# Runs the solver and the tests of failing jobs on three hosts that talk over TCP. A host is a set of
# namespaces with its own name, network and shared memory. No route leads out, and all of it ends
# with this script.
set -euo pipefail
cd "$(dirname "$0")/.."
hosts=(alpha beta gamma)
subnet=192.0.2

give_up() {
    echo "cannot make hosts: $1" >&2
    exit 1
}

if [ "${1:-}" != --isolated ]; then
    PATH=$PATH:/usr/sbin:/sbin
    for tool in unshare mount ip hostname; do
        command -v $tool >/dev/null || give_up "$tool is missing; install util-linux, iproute2 and hostname"
    done
    [[ $(mpiexec --version 2>&1) == HYDRA* ]] || give_up "the mpiexec on PATH is not MPICH's"
    isolate=(unshare --map-root-user --net --uts --mount-proc --pid --kill-child)
    refusal=$("${isolate[@]}" true 2>&1) || give_up "this user may not create namespaces ($refusal)"
    exec "${isolate[@]}" tests/hosts.sh --isolated "$@"
fi
shift
# Anywhere else, what follows would change the real machine's name, mounts and network.
[ $$ = 1 ] && [ -z "$(ip route)" ] || give_up "--isolated is only for this script's own use"

trap 'give_up "\"$BASH_COMMAND\" failed; the kernel must allow mounts, bridges and veth pairs"' ERR
mount -t tmpfs scratch /run
hostname login
ip link set lo up
ip link add lan up type bridge
ip address add $subnet.1/24 dev lan
printf '%s\n' "127.0.0.1 localhost" "$subnet.1 login" >/run/names
for index in "${!hosts[@]}"; do
    host=${hosts[index]} address=$subnet.$((10 + index))
    ip netns add "$host"
    ip link add "to-$host" up master lan type veth peer name lan netns "$host"
    printf '%s\n' "link set lo up" "link set lan up" "address add $address/24 dev lan" |
        ip -netns "$host" -batch -
    echo "$address $host" >>/run/names
done
mount --bind /run/names /etc/hosts
trap - ERR

# Like rsh, it takes a host and then the words of a shell command.
cat >/run/log-in <<'END'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts --ipc --mount \
    sh -c "hostname $host && mount -t tmpfs shm /dev/shm && exec $*"
END
chmod +x /run/log-in
printf '%s\n' "${hosts[@]}" >/run/machines
# Every mpiexec from here on deals its processes out to the hosts in turn.
export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=/run/log-in HYDRA_HOST_FILE=/run/machines HYDRA_IFACE=lan
export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lan

cat >/run/places.py <<'END'
import socket
import sys
from pathlib import Path

import numpy as np

import asyncaccel as aa


def bytes_received():
    return int(Path("/sys/class/net/lan/statistics/rx_bytes").read_text())


async def main(comm, hosts):
    place = socket.gethostname(), comm.node_rank
    assert place == (hosts[comm.rank % len(hosts)], comm.rank // len(hosts)), place
    data, before = np.full(1_000_000, comm.rank), bytes_received()
    await comm.barrier()
    await comm.bcast(data, 1)
    assert (data == 1).all()
    assert comm.rank == 1 or bytes_received() - before > data.nbytes, "the network was not used"
    print(f"rank {comm.rank} is on {place[0]}, with node_rank {place[1]}\n", end="")


aa.run(main, sys.argv[1:])
END
timeout --foreground 120 mpiexec -n 4 python /run/places.py "${hosts[@]}"
timeout --foreground 120 mpiexec -n 4 python examples/cg.py
python -m pytest -m mpi tests/comm/test_{run,failures,leaving,checks}.py tests/halo/test_mistakes.py "$@"
