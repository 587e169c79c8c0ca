from qsweep.cli import main

main(prog_name="qsweep")
