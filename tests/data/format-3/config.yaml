# The study that store/ holds, in format 3. Never regenerate it: later releases must read it as it is.
# runs.csv lists its finished runs. The last entry's run was stopped midway.
sweeps:
  - {d: 4, m_star: 2, n: [7, 14], seeds: 2, engine: [gd, flow], learning_rate: auto}
  - {d: 3, m_star: 2, n: 20, seeds: 2, m: 2, init: gaussian, label_noise: 0.1, spectrum: [2, 1], weight_decay: 0.01}
  - {d: 8, n: 24, seeds: 1, engine: gd-exact, certify: false}
