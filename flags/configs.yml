# The named configurations of `python -m tfdist.train --config NAME`.
# Those named mk1_ and mk2_ mirror Graphcore's TensorFlow CNN trainer. None names a data folder:
# pass --data-dir, or set DATA_DIR.

fashion_mnist_resnet8:
  dataset: fashion_mnist
  model: resnet
  model_size: 8
  replicas: 2
  batch_size: 64
  epochs: 10
  optimiser: momentum
  lr_schedule: cosine
  learning_rate: 0.1
  warmup_epochs: 0.5
  weight_decay: 5e-4
  BN_decay: 0.9
  logs_per_epoch: 4

mk2_resnet8_test:
  model: resnet
  model_size: 8
  dataset: cifar-10
  epochs: 10
  ckpts_per_epoch: 0
  validation: false
  enable_half_partials: true
  logs_per_epoch: 1

# ResNet-50 as in MLPerf

mk2_resnet50_mlperf_pod16: &mlperf
  model: resnet
  model_size: 50
  dataset: imagenet
  normalise_input: true
  standard_imagenet: true
  eight_bit_io: true
  fused_preprocessing: true
  replicas: 16
  batch_size: 16
  gradient_accumulation_count: 9
  epochs: 44
  optimiser: momentum
  momentum: 0.9
  weight_decay: 2.5e-5
  label_smoothing: 0.1
  lr_schedule: polynomial_decay_lr
  abs_learning_rate: 4.588
  abs_end_learning_rate: 1e-4
  warmup_epochs: 5
  batch_norm: true
  BN_decay: 0.9
  BN_span: 2
  pipeline: true
  pipeline_splits: [b1/0/relu, b1/2/relu, b2/3/relu]
  pipeline_schedule: Sequential
  enable_recomputation: true
  max_cross_replica_buffer_size: 52428800
  enable_half_partials: true
  available_memory_proportion: 0.2
  disable_variable_offloading: true
  internal_exchange_optimisation_target: memory
  epochs_per_ckpt: 4
  logs_per_epoch: 5
  mlperf_logging: true

mk2_resnet50_mlperf_pod16_bs20: &mlperf_bs20
  <<: *mlperf
  batch_size: 20
  gradient_accumulation_count: 6
  abs_learning_rate: 3.824
  epochs: 40
  pipeline_splits: [b1/0/relu, b1/2/relu, b2/0/relu, b2/2/relu, b3/0/relu, b3/3/relu]
  gather_conv_output: true
  available_memory_proportion: 0.15

mk2_resnet50_mlperf_pod64_bs20: &mlperf_pod64
  <<: *mlperf_bs20
  replicas: 64
  gradient_accumulation_count: 2
  abs_learning_rate: 5.098
  epochs: 41
  ckpt_epochs_offset: 1
  batches_per_step: 100000
  available_memory_proportion: 0.14

mk2_resnet50_mlperf_pod128_bs20:
  <<: *mlperf_pod64
  replicas: 128
  batch_size: 16  # despite the name
  gradient_accumulation_count: 1
  abs_learning_rate: 4.078
  epochs_per_ckpt: 1

mk2_resnet50_mlperf_pod16_lars: &mlperf_lars
  <<: *mlperf_bs20
  optimiser: LARS
  abs_learning_rate: 7.3
  epochs: 38
  warmup_epochs: 2
  weight_decay: 5e-5

mk2_resnet50_mlperf_pod64_lars:
  <<: *mlperf_lars
  replicas: 64
  gradient_accumulation_count: 2
  abs_learning_rate: 9
  epochs: 40
  max_reduce_many_buffer_size: 216

mk2_resnet50_mlperf_pod128_lars:
  <<: *mlperf_lars
  replicas: 128
  batch_size: 14
  gradient_accumulation_count: 2
  abs_learning_rate: 10.5
  epochs: 44

# ResNet-50 and ResNeXt-101

mk2_resnet50_base: &resnet50
  model: resnet
  model_size: 50
  dataset: imagenet
  normalise_input: true
  eight_bit_io: true
  epochs: 100
  weight_decay: 1e-4
  stable_norm: true
  enable_half_partials: true
  enable_recomputation: true
  internal_exchange_optimisation_target: balanced
  logs_per_epoch: 1

mk2_resnet50_gn_16ipus: &resnet50_gn
  <<: *resnet50
  replicas: 16
  batch_size: 8
  gradient_accumulation_count: 8
  epochs: 65
  optimiser: momentum
  lr_schedule: cosine
  label_smoothing: 0.1

mk2_resnet50_gn_64ipus:
  <<: *resnet50_gn
  replicas: 64
  gradient_accumulation_count: 2

mk2_resnet50_bn_16ipus: &resnet50_bn
  <<: *resnet50_gn
  batch_norm: true
  replicas: 4
  batch_size: 16
  gradient_accumulation_count: 256
  epochs: 100
  base_learning_rate_exponent: -13
  precision: 16.32
  pipeline: true
  shards: 4
  pipeline_splits: [b1/2/relu, b2/3/relu, b3/3/relu]
  pipeline_schedule: Grouped
  pipeline_num_parallel: 32
  available_memory_proportion: 0.15
  disable_variable_offloading: true

mk2_resnet50_bn_64ipus:
  <<: *resnet50_bn
  replicas: 16
  gradient_accumulation_count: 64

mk2_resnet50_bn_128ipus:
  <<: *resnet50_bn
  replicas: 32
  gradient_accumulation_count: 32

mk1_resnet50_16ipus:
  <<: *resnet50_gn
  eight_bit_io: false
  replicas: 4
  batch_size: 4
  gradient_accumulation_count: 64
  pipeline: true
  shards: 4
  pipeline_splits: [b1/2/relu, b2/3/relu, b3/5/relu]
  pipeline_schedule: Grouped
  max_cross_replica_buffer_size: 100000000
  available_memory_proportion: [0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.16, 0.2]
  logs_per_epoch: 16

mk2_resnext101_16ipus:
  <<: *resnet50_gn
  model: resnext
  model_size: 101
  replicas: 8
  batch_size: 6
  gradient_accumulation_count: 16
  epochs: 120
  base_learning_rate_exponent: -11
  pipeline: true
  shards: 2
  pipeline_splits: [b3/3/relu]
  pipeline_schedule: Grouped
  disable_variable_offloading: true
  logs_per_epoch: 16

# EfficientNet-B4

mk2_efficientnet_b4_16ipus_base: &b4  # a parent only: it has no splits
  model: efficientnet
  model_size: B4
  dataset: imagenet
  groups: 4
  mixup_alpha: 0.2
  cutmix_lambda: 0.85
  cutmix_version: 1
  optimiser: RMSprop
  lr_schedule: exponential
  weight_avg_exp: [0.97]
  precision: 16.32
  replicas: 4
  pipeline: true
  shards: 4
  pipeline_schedule: Grouped
  enable_recomputation: true
  enable_half_partials: true
  available_memory_proportion: 0.15
  disable_variable_offloading: true
  enable_conv_dithering: true
  internal_exchange_optimisation_target: balanced

mk2_efficientnet_b4_g1_16ipus: &b4_g1
  <<: *b4
  group_dim: 1
  expand_ratio: 6
  batch_size: 3
  gradient_accumulation_count: 64
  pipeline_splits: [block2b, block4b, block6c]

mk2_efficientnet_b4_g1_64ipus:
  <<: *b4_g1
  replicas: 16
  gradient_accumulation_count: 16

mk2_efficientnet_b4_g16_16ipus: &b4_g16
  <<: *b4
  group_dim: 16
  expand_ratio: 4
  batch_size: 5
  gradient_accumulation_count: 40
  pipeline_splits: [block2c, block4c, block6a]

mk2_efficientnet_b4_g16_64ipus: &b4_g16_64
  <<: *b4_g16
  replicas: 16
  gradient_accumulation_count: 8

mk2_efficientnet_b4_g16_64ipus_LARS:
  <<: *b4_g16_64
  gradient_accumulation_count: 38
  optimiser: LARS
  lr_schedule: polynomial_decay_lr
  base_learning_rate_exponent: -9.5
  warmup_epochs: 50
  available_memory_proportion: 0.2

# Reference experiments for slow links. Those on MNIST also run with --dataset fashion_mnist.

easgd_mlp:  # Zhang, Choromanska and LeCun's method
  dataset: mnist
  model: mlp
  loss: mse
  replicas: 4
  batch_size: 60
  iterations: 10000
  learning_rate: 0.01
  lr_schedule: constant
  warmup_epochs: 0
  algorithm: easgd
  easgd_mode: round_robin
  easgd_alpha: 0.01
  sync_period: 5
  seed: 73
  log_freq: 100
  eval_every: 1000
  epochs_per_ckpt: 4

consensus_allreduce: &consensus  # after Volkov and Shishatskiy's comparison
  dataset: fashion_mnist
  model: bn_mlp
  BN_decay: 0.9
  replicas: 4
  data_slice_idx: [0, 1, 2, 3]
  batch_size: 2500
  epochs: 10
  optimiser: adam
  learning_rate: 3e-4
  lr_schedule: constant
  warmup_epochs: 0
  seed: 1234
  logs_per_epoch: 1

consensus_dane:
  <<: *consensus
  algorithm: dane
  local_steps: 10
  repeat_batch: true
  dane_mu: 1e-4

consensus_admm:
  <<: *consensus
  algorithm: admm
  local_steps: 10
  repeat_batch: true
  admm_rho: 0.1

hierarchy_lenet:  # after GeoMX's example
  dataset: mnist
  model: lenet
  replicas: 4
  group_size: 2
  compression: fp16
  batch_size: 32
  epochs: 5
  optimiser: adam
  learning_rate: 0.01
  lr_schedule: constant
  warmup_epochs: 0
  logs_per_epoch: 4
