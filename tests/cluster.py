"""Real multi-process JAX on loopback."""

import contextlib
import socket

from tests.forks import Fork


@contextlib.contextmanager
def reserved_address():
    """An address for a coordinator. While this socket holds the port, the kernel offers it to nobody else."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # gRPC sets it too, and so may listen there.
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def launched(main, hosts, devices, *arguments):
    """`hosts` processes, each with `devices` CPU devices, which join up and then call `main(*arguments)`."""
    config = {"jax_platforms": "cpu", "jax_num_cpu_devices": devices}
    with reserved_address() as address:
        processes = [Fork(_host, address, hosts, host, main, arguments, config=config) for host in range(hosts)]
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()


def _host(address, hosts, host, main, arguments):
    import jax

    jax.distributed.initialize(
        address, hosts, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    main(*arguments)


def local_pieces(array):
    """[[start, stop] for each axis, values] for each of this host's shards."""
    return [
        [[part.indices(size)[:2] for part, size in zip(shard.index, array.shape, strict=True)], shard.data]
        for shard in array.addressable_shards
    ]
