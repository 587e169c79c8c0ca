# How many samples does the bilinear fit of least norm need to find a teacher of rank 4?
# See docs/science/bilinear.md.
output: results/bilinear
plugins: [config/examples/bilinear.py]
record: [test_error]
record_times: [0]  # only its final value is wanted
fit: {success: {column: test_error, below: 1e-3}}

sweeps:
  d: 40
  m_star: 4
  teacher_scale: 2
  sensing: bilinear
  length: 0.5d
  init: gaussian
  engine: erm
  weight_decay: 1e-5
  n: [32, 64, 98, 128, 161, 192, 208, 224, 240, 256]
  seeds: 24
