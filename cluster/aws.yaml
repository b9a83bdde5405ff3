# An AWS cluster with a small head and spot GPU workers that autoscale from zero and back.
# This file has been checked against Ray's and EC2's schemas, and has never run on AWS.
# Fill in AMI_ID, which differs by region, from:
#
#     aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
#       /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
#
# Then configure AWS credentials, run `pip install boto3`, and run in the project's root directory:
#
#     ray up cluster/aws.yaml
#     python tuner/run.py uarn --cluster cluster/aws.yaml
#     ray down cluster/aws.yaml      # stops the head; its disk is kept and still billed
#
# Ray creates a security group that allows only SSH from outside.
# It also creates the head's IAM role, ray-autoscaler-v1, with AmazonEC2FullAccess and
# AmazonS3FullAccess, which cover every instance and bucket of the account. To grant less, see
# docs/clusters.md.
cluster_name: uda-tuner
max_workers: 8
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # `ray down` stops the head, whose disk may contain results that were not fetched. With false, it
  # terminates the head and deletes them. Spot workers are always terminated.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # The head runs only the driver.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image AMI_ID
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
      MetadataOptions: {HttpTokens: required}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: {HttpTokens: required}
      # Without this line, workers are on-demand instances, and idle ones keep their disks.
      InstanceMarketOptions: {MarketType: spot}
      # For --storage s3://…, name a profile that may read, write and delete there. The head starts
      # the workers, so its role also needs iam:PassRole on that profile's role (docs/clusters.md).
      # IamInstanceProfile: {Name: WORKER_PROFILE}

auth_mode: token
rsync_exclude: [auth_token, ray-auth-token-*]  # The head generates its own token.

file_mounts:
  ~/.uda-tuner/setup/node.py: tuner/remote/node.py
  ~/.uda-tuner/setup/pyproject.toml: pyproject.toml
cluster_synced_files:
  - ~/.uda-tuner/setup/matched.json
  - ~/.uda-tuner/setup/token

# Every command list is set, because Ray's defaults install a nightly build and expose the dashboard.
setup_commands:
  - cloud-init status --wait || true
  - sudo add-apt-repository -y ppa:deadsnakes/ppa  # Ubuntu 24.04 ships Python 3.12.
  - sudo apt-get -qy -o DPkg::Lock::Timeout=600 install python3.14-venv python3.14-dev gcc  # for Triton
head_setup_commands:
  - python3 ~/.uda-tuner/setup/node.py install head boto3
worker_setup_commands:
  - python3 ~/.uda-tuner/setup/node.py install worker

head_start_ray_commands:
  - >-
    python3 ~/.uda-tuner/setup/node.py ray start --head --port=6399
    --dashboard-host=127.0.0.1 --dashboard-port=8299
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - python3 ~/.uda-tuner/setup/node.py ray start --address=$RAY_HEAD_IP:6399
