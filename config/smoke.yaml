# This study takes a few seconds. Use it to test an installation or a cluster.
output: results/smoke
sweeps:
  - d: 4
    m_star: [1, 2, 4]
    seeds: 20
