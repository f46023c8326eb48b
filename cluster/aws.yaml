# A cluster on AWS whose CPU and GPU workers start when a run asks for them. docs/cluster.md has the commands.
# `ray up` needs boto3 and your AWS credentials. For YOUR_IMAGE_ID, take Ubuntu 24.04 with NVIDIA's driver:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: manyarms
auth_mode: token
max_workers: 10
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false        # `ray down` deletes the machines and their disks

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config: &machine
      InstanceType: m6i.xlarge
      ImageId: YOUR_IMAGE_ID
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      <<: *machine
      InstanceType: m6i.2xlarge
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge      # one NVIDIA L4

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
  - ~/manyarms-venv/bin/python -m pip install --quiet boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379"
