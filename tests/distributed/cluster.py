"""A Ray cluster on loopback, in a process of its own so that Ray's threads and signal handlers stay out of pytest.

It prints its address. Then each line of input adds a worker node, and is answered with that node's id and process.
"""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    head = {
        "num_cpus": 0,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "_system_config": {
            "health_check_period_ms": 500,
            "health_check_failure_threshold": 3,
            "enable_metrics_collection": False,
        },
    }
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            # Two CPUs, so that the survivor has room for the actor of the one that is killed.
            node = cluster.add_node(num_cpus=2)
            print(node.node_id, node.all_processes["raylet"][0].process.pid, flush=True)
    finally:
        cluster.shutdown()
