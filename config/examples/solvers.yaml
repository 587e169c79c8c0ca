# How many samples do three classic solvers need for complex phase retrieval, from one start?
# See docs/science/phase-retrieval.md.
output: results/solvers
plugins: [config/examples/solvers.py]

model: {field: complex, m: 1, init: spectral}
# One test for all three. It also leaves out the fit to convergence times, which an estimator lacks.
fit: {success: {column: population_loss, below: 1e-5}}

sweeps:
  - name: Wirtinger flow
    engine: wirtinger_flow
    max_steps: 2500
    <<: &grid {d: 128, alpha: [2.5, 3, 3.5, 4, 4.5, 5, 6], seeds: 20, certify: false}
  - name: Amplitude flow
    engine: gd-exact
    loss: amplitude
    max_steps: 2500
    <<: *grid
  - name: Gerchberg–Saxton
    engine: gerchberg_saxton
    <<: *grid
