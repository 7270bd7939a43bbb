from router.cli.serve import main

main()
