# A cluster on Google Cloud whose CPU and GPU workers start when a run asks for them. Replace YOUR_PROJECT_ID;
# docs/cluster.md has the commands. `ray up` needs google-api-python-client, cryptography and your credentials.
cluster_name: manyarms
auth_mode: token
max_workers: 10
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: YOUR_PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false        # `ray down` deletes the machines and their disks

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            # Ubuntu 24.04 with NVIDIA's driver. One image gives every node the same Python.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks: *disks
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8    # one NVIDIA L4
      disks: *disks
      scheduling: {onHostMaintenance: TERMINATE}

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
  # A new machine updates itself at first, and holds the locks of apt meanwhile.
  - for try in {1..60}; do sudo apt-get update -qq && exit; sleep 5; done; exit 1
  - sudo DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=600 python3-venv
  - PYTHON=/usr/bin/python3 bash ~/manyarms-source/cluster/install.sh

head_setup_commands:
  - ~/manyarms-venv/bin/python -m pip install --quiet google-api-python-client

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379"
