# A build with the RPC backend also ships its worker, so that both ends speak the same protocol.
if(GGML_RPC)
    set(rpc_worker ggml-rpc-server)
    add_executable(${rpc_worker} "${LLAMA_CPP_SOURCE_DIR}/tools/rpc/rpc-server.cpp")
    target_link_libraries(${rpc_worker} PRIVATE ggml)
    target_compile_features(${rpc_worker} PRIVATE cxx_std_17)
endif()
