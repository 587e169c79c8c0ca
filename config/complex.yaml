# This study draws the phase diagram for complex signals, and certifies their thresholds against d.
# See docs/science/phase-retrieval.md.
output: results/complex

model:
  field: complex

training:
  engine: flow

sweeps:
  - {d: 8, m_star: [1, 2, 3, 4, 6, 8], seeds: 60, certify: [unique, least-trace]}

  # Certificates need no training, so they reach larger d.
  - {d: [8, 16], seeds: 500, train: false, certify: [unique, least-trace]}
  - {d: 32, seeds: 200, train: false, certify: [unique, least-trace]}
  - {d: 64, seeds: 60, train: false, certify: [unique, least-trace]}
  - {d: 128, seeds: 16, train: false, certify: [unique, least-trace]}
