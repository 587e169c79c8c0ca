# The study that store/ holds, as the first release computed it. Never regenerate it.
sweeps:
  # One wrong run each: two dips, two standstills, a loss, an advice, and an error.
  - {d: 2, m_star: 2, n: 4, seeds: [23], weight_decay: 0.001, certify: false}
  - {d: 1, m_star: 2, n: 3, seeds: [725], inputs: sphere, weight_decay: 0.0218, learning_rate: 0.0345, engine: gd-exact, certify: false}
  - {d: 8, n: 32, seeds: [1], label_noise: 0.5, max_steps: 1e6}
  - {d: 8, m_star: 8, n: 16, seeds: [56], inputs: sphere, teacher: orthonormal, init_scale: 0.01, max_steps: 1e6, certify: false}
  - {d: 16, n: 32, seeds: [5], init: gaussian, learning_rate: 0.03, certify: false}
  - {d: 4, m_star: 4, n: 24, seeds: [76], m: 1, learning_rate: 0.3, certify: false}
  - {d: 5, n: 17, seeds: 1, certify: false}
  # Sound runs: recovered, overfit, and unfinished in the slow tail.
  - {d: 6, n: [8, 24], seeds: 2}
  - {d: 6, n: 24, seeds: 2, max_steps: 1e5}
