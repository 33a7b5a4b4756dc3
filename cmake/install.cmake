# Everything that the wheel gets from llama.cpp goes into llama_cpp/lib.
function(shared_libraries_below folder result)
    get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
    get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
    set(found "")
    foreach(target IN LISTS targets)
        get_target_property(type ${target} TYPE)
        if(type MATCHES "^(SHARED|MODULE)_LIBRARY$")
            list(APPEND found ${target})
        endif()
    endforeach()
    foreach(child IN LISTS children)
        shared_libraries_below("${child}" below)
        list(APPEND found ${below})
    endforeach()
    set(${result} ${found} PARENT_SCOPE)
endfunction()

set(lib llama_cpp/lib)
shared_libraries_below("${PROJECT_SOURCE_DIR}" libraries)
list(REMOVE_ITEM libraries ${unbuilt_variants})
foreach(library IN LISTS libraries ITEMS llama-preflight ${rpc_worker})
    # A wheel would store each link of a versioned chain as a copy.
    set_property(TARGET ${library} PROPERTY VERSION)
    set_property(TARGET ${library} PROPERTY SOVERSION)
    install(FILES "$<TARGET_FILE:${library}>" DESTINATION ${lib} COMPONENT python
            PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endforeach()

set(source "${LLAMA_CPP_SOURCE_DIR}")
install(FILES "${source}/convert_hf_to_gguf.py" DESTINATION ${lib}/converter COMPONENT python)
install(DIRECTORY "${source}/conversion" DESTINATION ${lib}/converter COMPONENT python
        PATTERN __pycache__ EXCLUDE)
install(DIRECTORY "${source}/gguf-py/gguf" DESTINATION ${lib}/converter/gguf-py COMPONENT python
        PATTERN __pycache__ EXCLUDE PATTERN scripts EXCLUDE)

install(FILES "${source}/LICENSE" DESTINATION ${lib}/licenses RENAME LICENSE-llama.cpp COMPONENT python)
install(DIRECTORY "${source}/licenses/" DESTINATION ${lib}/licenses COMPONENT python)
install(DIRECTORY "${source}/vendor/hash" DESTINATION ${lib}/licenses COMPONENT python
        FILES_MATCHING PATTERN "LICENSE*")
