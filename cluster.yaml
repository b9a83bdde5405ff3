# A Ray cluster of your own machines. Replace the values in capitals, then run in this directory:
#
#     ray up cluster.yaml
#     python tuner/run.py uarn
#
# Each machine needs Linux, sshd, rsync and python3.14 with venv. A GPU machine also needs gcc and
# Python's headers. See docs/clusters.md.
# Until you fill in this file, commands run locally.
cluster_name: uda-tuner

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: []  # such as [gpu2.example.org, 10.0.0.3]
  # The GPUs to use on each machine, by nvidia-smi's indices. An unlisted machine uses all its GPUs.
  gpus: {}  # such as {gpu2.example.org: [0, 1], 10.0.0.3: []}

auth:
  ssh_user: USER_NAME
  # Ray copies this key to the head, so create a dedicated one without a passphrase:
  #     ssh-keygen -N '' -f ~/.ssh/uda-tuner && ssh-copy-id -i ~/.ssh/uda-tuner USER@EACH_MACHINE
  ssh_private_key: ~/.ssh/uda-tuner

# Nothing below needs changing, unless one of the ports is in use.
auth_mode: token
# The head generates its own token. Ray would overwrite the token of other Ray jobs there with yours.
rsync_exclude: [auth_token, ray-auth-token-*]

file_mounts:
  ~/.uda-tuner/setup/node.py: tuner/remote/node.py
  ~/.uda-tuner/setup/pyproject.toml: pyproject.toml
cluster_synced_files:
  - ~/.uda-tuner/setup/matched.json
  - ~/.uda-tuner/setup/token

head_setup_commands:
  - python3 ~/.uda-tuner/setup/node.py install head
worker_setup_commands:
  - python3 ~/.uda-tuner/setup/node.py install worker

head_start_ray_commands:
  - >-
    python3 ~/.uda-tuner/setup/node.py ray start --head --port=6399
    --dashboard-host=127.0.0.1 --dashboard-port=8299 --ray-client-server-port=8298
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - python3 ~/.uda-tuner/setup/node.py ray start --address=$RAY_HEAD_IP:6399
