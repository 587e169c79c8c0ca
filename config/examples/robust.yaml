# With heavy-tailed inputs, one extreme sample can make SGD on the square loss diverge.
# Which loss prevents that? See docs/guides/plugins.md.
output: results/robust
plugins: [config/examples/robust.py]

sweeps:
  d: 8
  inputs: student_t
  dof: [4.5, 30]
  loss: [square, huber, cauchy]
  engine: sgd
  batch_size: 4
  learning_rate: 0.01
  threshold: 0.1
  max_steps: 10000
  alpha: [2, 3, 4, 6, 9, 14]
  seeds: 16
