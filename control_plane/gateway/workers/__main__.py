from control_plane.gateway.workers.worker import main

main()
