from specc.tools.main import main

if __name__ == "__main__":
    main("specc.tools.compare.command:compare", "python -m specc.tools.compare")
