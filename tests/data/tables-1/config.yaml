# The study whose tables the first release wrote here. Never regenerate them.
sweeps:
  - {d: 3, m_star: [1, 2], n: [4, 6, 7, 8, 10], seeds: 3}
  - {d: 3, n: [9], seeds: 3, label_noise: 0.1}
