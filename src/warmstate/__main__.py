from warmstate.api.cli import main

main()
