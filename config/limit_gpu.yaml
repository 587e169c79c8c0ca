# This study computes certified thresholds at m* = 1 up to d = 4,096, on a GPU.
# See docs/science/limit.md and docs/guides/gpu.md.
# Without a GPU, add --config 'jobs={device: cpu}'. The study then takes five hours of CPU time.
output: results/limit_gpu

jobs:
  device: cuda

sweeps:
  - {d: [16, 32], seeds: 1000, train: false}
  - {d: 64, seeds: 500, train: false}
  - {d: 128, seeds: 200, train: false}
  - {d: 256, seeds: 64, train: false}
  - {d: 512, seeds: 32, train: false}
  - {d: 1024, seeds: 20, train: false}
  - {d: 2048, seeds: 6, train: false}
  - {d: 4096, seeds: 4, train: false}
