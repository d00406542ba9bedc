"""Real Ray nodes on loopback, for the benchmark and the tests."""

import contextlib
import os
import secrets
import signal
import tempfile
from unittest import mock

import psutil

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes


class LoopbackCluster(contextlib.ExitStack):
    """The first node is the head. Until it is closed, this process's environment holds the cluster's own token."""

    def __init__(self):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True))
        settings = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps loopback for the machine's outward address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,  # its name is short, since sockets lie in it
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",  # a refused connection then shows soon; silence still takes a minute
            "RAY_memory_monitor_refresh_ms": "0",
        }
        self.enter_context(mock.patch.dict(os.environ, settings))
        from ray.cluster_utils import Cluster

        self.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # if it was read before
        # Even with no dashboard and no usage statistics, that process asks the clouds' metadata addresses where it is.
        self.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        self._cluster, self._nodes = Cluster(shutdown_at_exit=False), {}
        self.callback(lambda: [self.kill(name) for name in reversed(self.names)])

    @property
    def address(self):
        return self._cluster.address

    @property
    def names(self):
        return list(self._nodes)

    def start(self, name, cpus=1, memory=8 << 30, **environment):
        self._nodes[name] = self._cluster.add_node(
            node_name=name,
            node_ip_address="127.0.0.1",
            num_cpus=cpus,
            memory=memory,
            object_store_memory=_OBJECT_STORE_BYTES,
            env_vars=environment,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )

    def processes(self, name):
        started = [info.process for infos in self._nodes[name].all_processes.values() for info in infos]
        parents = [psutil.Process(process.pid) for process in started if process.poll() is None]
        return [each for parent in parents for each in (parent, *parent.children(recursive=True))]

    def freeze(self, name):
        """As when a machine loses its power or its cable: nothing answers, and no socket is closed."""
        self._signal(name, signal.SIGSTOP)

    def kill(self, name):
        self._signal(name, signal.SIGKILL)
        self._nodes.pop(name).kill_all_processes(check_alive=False, wait=True)

    def _signal(self, name, number):
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
