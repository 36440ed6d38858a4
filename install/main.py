"""`puretune` and `python -m puretune`."""

from puretune import train

main = train.main

if __name__ == "__main__":
    main()
