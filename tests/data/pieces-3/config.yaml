# The study that store/ holds, in format 3. Never regenerate it, nor edit the files beside it.
plugins: [pieces.py]
record: [trace]
sweeps: {d: 2, n: 3, seeds: 1, teacher_file: teacher.txt, engine: constant, factor: 2}
