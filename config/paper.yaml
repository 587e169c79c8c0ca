# This study draws every figure of the paper, with the paper's sample sizes and step budgets.
# See docs/science/paper.md.
output: results/paper
paper_figures: true

training:
  learning_rate: 0.003
  max_steps: paper

sweeps:
  # Figures B.2 and B.4
  - d: [4, 8, 16, 32]
    m_star: 1
  - d: [4, 8, 16, 32]
    m_star: 1
    alpha: {start: 1, stop: 6, step: 0.25}

  # Figures 1 and B.5
  - d: 8
    m_star: [1, 2, 3, 4, 5, 6, 7, 8, 10, 12]
    teacher: [gaussian, orthonormal]
  - d: 16
    m_star: [1, 2, 4, 6, 8, 12, 16, 20]
    teacher: [gaussian, orthonormal]

  # Figure B.1. A loss threshold of 0 lets runs go on to the end of their step budget.
  - {d: 4, m_star: 4, alpha: [1.5, 2, 2.5, 3, 4, 6], seeds: 300, threshold: 0}
  - {d: [8, 16], m_star: 4, alpha: [2, 3, 4, 5, 6, 8], seeds: 100, threshold: 0}

  # Figure B.3
  - {d: 4, m_star: 1, n: 7, seeds: 1000, threshold: 0, max_steps: [1e6, 1e7, 1e8]}

  # Certified thresholds at larger d than the paper's. They need no training.
  - {d: [64, 128], m_star: 1, train: false}
