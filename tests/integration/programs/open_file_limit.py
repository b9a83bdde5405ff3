"""Print a Ray worker's open-file limit, starting from a limit of 256."""

import resource

from tuner.execution.ray_runtime import start_local_ray

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with start_local_ray(1):
    import ray

    print(ray.get(ray.remote(lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0]).remote()))
