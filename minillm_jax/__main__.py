from minillm_jax._cli.main import main

main()
