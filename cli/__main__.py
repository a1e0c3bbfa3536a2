from deformserve.cli.main import main

main()
