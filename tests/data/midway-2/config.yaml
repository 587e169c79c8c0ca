# Each of these runs was stopped midway by the release of format 2. Never regenerate store/.
record: [overlap]
sweeps:
  - {d: 5, n: 20, seeds: 1, certify: false, engine: erm, weight_decay: 0.01}
  - {d: 5, n: 20, seeds: 1, certify: false, engine: flow}
  - {d: 5, n: 20, seeds: 1, certify: false, engine: gd, learning_rate: auto}
  - {d: 5, n: 20, seeds: 1, certify: false, engine: sgd, batch_size: 4, momentum: 0.5, learning_rate: 0.001, max_steps: 3e6}
  - {d: 5, n: 4, seeds: 1, certify: false, engine: adam, online: true, max_steps: 1e5, threshold: 0}
  - {d: 5, n: 20, seeds: 1, certify: false, engine: flow, starts: 3, weight_decay: 0.1}
  - {d: 64, n: 2000, m: 2, m_star: 2, seeds: 1, certify: false, engine: flow, max_time: 0.1}  # explicit steps
