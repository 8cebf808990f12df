from boxforge.cli import main

main()
