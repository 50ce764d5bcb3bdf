# warmstate on your own hosts. Fill in the four <...> values, and choose the model on the last
# line of head_start_ray_commands. Then, from this folder:
#
#   ray up ray_cluster.yaml      # installs, starts, and returns once the server answers
#   ray down ray_cluster.yaml    # drains, and stops
#
# docs/deployment.md says what the hosts need, and how to fetch the API key.
cluster_name: warmstate

provider:
  type: local
  head_ip: <head address>
  worker_ips: [<worker addresses>]

auth:
  ssh_user: <user>
  ssh_private_key: <key file> # it is copied to the head, which logs in to the workers with it

auth_mode: token

file_mounts:
  ~/.warmstate/source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - ~/.warmstate/source/deploy/install.sh

head_start_ray_commands:
  - ray stop
  # The newer autoscaler does not bring up the workers of a local provider.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --node-ip-address=$(ssh_address)
    --autoscaling-config=~/ray_bootstrap_config.yaml --include-dashboard=false --object-store-memory=268435456
  - python ~/.warmstate/source/deploy/await_hosts.py
  # Takes the arguments of `warmstate serve`. Give it a rank for each GPU, or for each CPU host.
  - ~/.warmstate/source/deploy/server.sh start Qwen/Qwen3.5-0.8B -dp 2 --host 0.0.0.0 --port 8000

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(ssh_address) --object-store-memory=268435456
