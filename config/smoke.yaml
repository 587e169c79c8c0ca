# A study of a few seconds, to try an installation or a cluster.
output: results/smoke
sweeps:
  - d: 4
    m_star: [1, 2, 4]
    seeds: 20
