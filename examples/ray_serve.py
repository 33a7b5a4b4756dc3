"""Replicas of the OpenAI-compatible server on a Ray cluster, behind one address. See docs/scaling.md.

python examples/ray_serve.py MODEL.gguf --replicas 2 --port 8000
"""

import argparse
import os
import threading

import ray
from fastapi import FastAPI
from ray import serve

N_PARALLEL = 4


def replicas(arguments: argparse.Namespace) -> serve.Application:
    def make_app() -> FastAPI:
        """Runs in each replica, so each loads a model of its own."""
        from llama_cpp.server.app import create_app
        from llama_cpp.server.settings import ModelSettings, ServerSettings

        model = ModelSettings(
            model=arguments.model,
            n_ctx=8192,
            n_parallel=N_PARALLEL,
            n_threads=arguments.cpus,
            n_threads_batch=arguments.cpus,
            n_gpu_layers=-1,
            verbose=False,
        )
        return create_app(server_settings=ServerSettings(), model_settings=[model])

    @serve.deployment(
        num_replicas=arguments.replicas,
        max_ongoing_requests=N_PARALLEL,
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": arguments.gpus},
    )
    @serve.ingress(make_app)
    class Server:
        pass

    return Server.bind()  # type: ignore[attr-defined]  # the decorators add it


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a model that every node can read.")
    parser.add_argument("model", type=os.path.abspath)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each replica")
    parser.add_argument("--gpus", type=float, default=0, help="for each replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init()
    serve.start(proxy_location="HeadOnly", http_options={"host": arguments.host, "port": arguments.port})
    serve.run(replicas(arguments))
    print(f"Serving on http://{arguments.host}:{arguments.port}/v1. Ctrl-C stops it.", flush=True)
    try:
        threading.Event().wait()
    except KeyboardInterrupt:
        serve.shutdown()
