# Shard the weights over the GPUs of a torchrun launch.
defaults: [default, _self_]

fsdp: true
