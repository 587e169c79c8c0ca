# This study has a teacher whose eigenvalues follow a power law. It compares the student's errors
# with theory, and fits their exponents. See docs/science/scaling.md.
output: results/scaling

model:
  sensing: centred
  init: gaussian
  spectrum_exponent: 1.25
  teacher_norm: frobenius
  delta: 0.1

training:
  engine: erm
  weight_decay: 0.1

sweeps:
  # The error against n, from n = 10d on. The summary picks the best weight decay for each n.
  - d: 100
    m_star: d
    n: {start: 1000, stop: 20000, per_decade: 4}
    weight_decay: [0.05, 0.1, 0.2, 0.4, 0.8]
    seeds: 6

  # The error against the student's width. With few samples, a narrow student is the best.
  - {d: 100, m_star: d, m: {start: 1, stop: 100, per_decade: 5}, n: 3162, seeds: 6}

  # With many samples, a narrow student's error comes from the small eigenvalues that it leaves out.
  - {d: 100, m_star: d, m: [3, 4, 6, 8, 11], n: 30000, seeds: 6}
