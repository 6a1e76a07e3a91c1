from lastbit._command import main

main()
