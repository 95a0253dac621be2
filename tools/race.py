from specc.tools.main import main

if __name__ == "__main__":
    main("specc.tools.bench.race:main", f"python -m {__spec__.name}")
