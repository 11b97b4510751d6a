# With this folder on PYTHONPATH, torch.compile finds the backend as it would an installed one.
set(dist_info ${PROJECT_BINARY_DIR}/python/graphopt-${PROJECT_VERSION}.dist-info)
file(WRITE ${dist_info}/METADATA
     "Metadata-Version: 2.1\nName: graphopt\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${dist_info}/entry_points.txt
     "[torch_dynamo_backends]\ngraphopt = graphopt._backend.entry:compile_graph\n")
