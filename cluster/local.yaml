# A cluster of machines that you already have. Replace each YOUR_ value; docs/cluster.md has the commands.
# Every machine needs sshd, rsync and the same version of Python, 3.11 or later, with venv.
# `ray up` ends any other Ray that this user runs on them.
cluster_name: manyarms
auth_mode: token

provider:
  type: local
  head_ip: YOUR_HEAD_IP
  worker_ips: [YOUR_WORKER_IP]      # as many as you have

auth:
  ssh_user: YOUR_USER
  ssh_private_key: YOUR_KEY_FILE    # it is copied to the head, which sets the workers up

# Sources are relative to where `ray up` runs: the root of the checkout. Every node gets these.
file_mounts:
  ~/manyarms-source/README.md: README.md
  ~/manyarms-source/pyproject.toml: pyproject.toml
  ~/manyarms-source/constraints.txt: constraints.txt
  ~/manyarms-source/cluster: cluster
  ~/manyarms-source/experiments: experiments
  ~/manyarms-source/models: models
  ~/manyarms-source/platform: platform
rsync_exclude: [__pycache__]

setup_commands:
  - PYTHON=python3 bash ~/manyarms-source/cluster/install.sh

# Autoscaler v2, which `ray up` turns on, never starts this provider's workers.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379"
