from spmdplan.cli import main

main()
