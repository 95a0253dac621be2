from specc.tools.main import main

if __name__ == "__main__":
    main("specc.tools.bench.compare.command:compare", f"python -m {__spec__.name}")
