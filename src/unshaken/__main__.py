from unshaken.cli import main

main()
